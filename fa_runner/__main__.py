"""`python -m fa_runner` is `fa-run`, in the form that torchrun starts."""

import sys

from fa_runner.cli.run import main

sys.exit(main())
