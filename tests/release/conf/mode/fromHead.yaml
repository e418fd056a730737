_target_: from_head.FromHead
