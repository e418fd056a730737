"""What autograd's operations do, by their names."""

import re

_MIXING = re.compile(r"Mm|[a-z]mm|Mv|[a-z]mv|Dot|Conv|Rnn|Lstm|Gru|[Ll]inear|Matmul|Attention|dist")
_PASSIVE = re.compile(
    r"^port$|Pool|Mean|Amax|^MaxBackward|Dropout|View|Reshape|Permute|Transpose|Squeeze|Unsqueeze"
    r"|Select|Slice|Index|Clone|Copy|Expand|Alias|AsStrided|Pad|Upsample"
)


def mixes_features(operation: str) -> bool:
    """A product or a convolution, whose backward pass goes through its operand's transpose."""
    return bool(_MIXING.search(operation))


def is_passive(operation: str, inputs: int) -> bool:
    """It pools, drops or rearranges values, as opposed to an activation or a normalisation."""
    # On the CPU, dropout is a product with a mask that has no gradient.
    return bool(_PASSIVE.search(operation)) or (operation == "MulBackward0" and inputs == 1)
