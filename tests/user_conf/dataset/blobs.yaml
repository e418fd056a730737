train:
  _target_: user_code.blobs
  samples: 300
test:
  _target_: user_code.blobs
  samples: 40
  seed: 1
workers: 0
