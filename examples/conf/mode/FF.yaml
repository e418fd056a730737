_target_: forward_forward.ForwardForward
threshold: 1.0
