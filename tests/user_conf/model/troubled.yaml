_target_: user_code.Troubled
trouble: none
