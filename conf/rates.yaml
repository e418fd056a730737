# The learning rates, with the setting that each belongs to. `make rates` tunes them again and
# rewrites this file, so a comment has to stand in this header.
#
# slower_at_depth  The rules whose borrowed rate falls in a deep MLP. Under them, each layer's
#                  signal depends on all the layers above it. The others did worse at a lower rate.
# spoil_pretrained The rules whose signal is too far from the gradient for a pretrained model.
#                  fine_tuning/usual.yaml gives them a rate that hardly moves its hidden layers.
#
# An entry is named after a preset, or after the data set, model and optimizer whose default it is.
# A preset takes its rates from the entry of its name, so its file has no lr.
#
# settings   The arguments of fa-run under which its rates count as tuned or published.
#            Under any other setting they are borrowed.
# also_for   Other choices that borrow these rates.
# paper      Whose protocol the preset follows.
# note       How the rates that stand here were chosen.
# search     How `make rates` chooses them. Without it, that is lr=search.
# tuned      The rates that we chose on the validation set.
# published  The rates of the paper or its code.
# borrowed   The rates of other rules. `default` is for each rule that is not named.
slower_at_depth: [BP, FA, uSF, frSF, brSF, KP, WM, PC, PCALM, ePC, EP, DTP, NP]
spoil_pretrained: [FA, uSF, frSF, brSF, KP, WM, DFA, sDFA, DRTP, noisyDFA, DKP, F3, NDFA,
  FDFA, PEPITA, local, predsim, CwComp, DTP, NP]
entries:
  digits-mlp-adam:
    settings: ['dataset=digits model=mlp optimizer=adam model.hidden=[500,500] model.activation=tanh
        scheduler=linear epochs=30 batch_size=64']
    note: Chosen on the validation split. Which rates were tried was not recorded.
    tuned: {BP: 0.003, FA: 0.003, DFA: 0.003, sDFA: 0.003, DRTP: 0.01, shallow: 0.003, predsim: 0.01,
      PEPITA: 0.01, DTP: 0.003, SoftHebb: 0.01, NP: 0.003, MeZO: 0.003}
    borrowed: {default: 0.003}
  mnist-mlp-plain_sgd:
    settings: ['dataset=mnist model=mlp optimizer=plain_sgd model.hidden=[500,500] model.activation=tanh
        scheduler=linear epochs=10 batch_size=128']
    also_for: [fashion_mnist-mlp-plain_sgd]
    note: Version 0.3.0 chose the rates of MeZO by `search`.
    search: lr=3e-4,6e-4,1.2e-3
    tuned: {MeZO: 0.0006}
    borrowed: {default: 0.1}
  mnist-mlp-adam:
    settings: ['dataset=mnist model=mlp optimizer=adam model.hidden=[500,500] model.activation=tanh
        scheduler=linear epochs=10 batch_size=128']
    also_for: [fashion_mnist-mlp-adam]
    note: Chosen on the validation split. Which rates were tried was not recorded.
    tuned: {BP: 0.003, FA: 0.003, DFA: 0.003, sDFA: 0.003, DRTP: 0.003, F3: 0.01, shallow: 0.01,
      DTP: 0.003, SoftHebb: 0.03, NP: 0.001, MeZO: 0.003}
    borrowed: {predsim: 0.001, PEPITA: 0.001, default: 0.003}
  cifar10-cnn-adam:
    settings: [dataset=cifar10 model=cnn optimizer=adam scheduler=linear epochs=8 batch_size=100]
    note: Chosen on the validation split. Which rates were tried was not recorded. CwComp's
      was chosen for an earlier form of the rule.
    tuned: {BP: 0.001, FA: 0.001, DFA: 0.003, DRTP: 0.001, shallow: 0.003}
    borrowed: {CwComp: 0.003, default: 0.001}
  cifar10-cnn-plain_sgd:
    settings: [dataset=cifar10 model=cnn optimizer=plain_sgd scheduler=linear epochs=8 batch_size=100]
    note: MeZO's is the best of four on the validation split, with subset=4000 epochs=2.
    borrowed: {MeZO: 0.001, default: 0.1}
  text-transformer-adam:
    settings: [dataset=text model=transformer optimizer=adam dataset.path=data/tinyshakespeare.txt]
    note: Chosen on Tiny Shakespeare's validation split. Which rates were tried, and for how
      many epochs, was not recorded. A run on any text file borrows them.
    tuned: {BP: 0.01, DFA: 0.003, shallow: 0.03}
    borrowed: {default: 0.003}
  mnist-small_mlp-adam:
    settings: ['dataset=mnist model=small_mlp optimizer=adam model.hidden=[128,128] model.activation=tanh
        scheduler=linear epochs=10 batch_size=128']
    note: The rates of PC, EP, FF, CwComp, AugLocal, PCALM and ePC are the winners of experiment=all_rules.
      Each of the others is the best of eight between 0.0003 and 0.3 on the validation split.
    tuned: {BP: 0.00118, FA: 0.00118, DFA: 0.00293, sDFA: 0.00118, DRTP: 0.00293, noisyDFA: 0.00118,
      uSF: 0.00293, frSF: 0.00293, brSF: 0.00293, WM: 0.00118, F3: 0.0099, NDFA: 0.00118,
      FDFA: 0.00118, PEPITA: 0.00118, local: 0.00118, predsim: 0.00293, DTP: 0.00118, SoftHebb: 0.155,
      NP: 0.000422, MeZO: 0.00293, shallow: 0.155, AugLocal: 0.00133, PCALM: 0.00178, ePC: 0.00421,
      PC: 0.00133, EP: 0.00075, FF: 0.00075, CwComp: 0.00237}
    borrowed: {default: 0.00118}
  mnist-small_mlp-plain_sgd:
    settings: ['dataset=mnist model=small_mlp optimizer=plain_sgd model.hidden=[128,128] model.activation=tanh
        scheduler=linear epochs=10 batch_size=128']
    note: The winner of experiment=all_rules.
    tuned: {MeZO: 0.00178}
    borrowed: {default: 0.1}
  mnist-small_mlp-adamw:
    settings: ['dataset=mnist model=small_mlp optimizer=adamw model.hidden=[128,128] model.activation=tanh
        scheduler=linear epochs=10 batch_size=128']
    note: Each is the best of eight rates between 0.0003 and 0.3 on the validation split.
    tuned: {KP: 0.00293, DKP: 0.00534}
    borrowed: {default: 0.001}
  fashion_mnist-small_mlp-adam:
    settings: ['dataset=fashion_mnist model=small_mlp optimizer=adam model.hidden=[128,128]
        model.activation=tanh scheduler=linear epochs=10 batch_size=128']
    note: The rates of PC, EP, FF, CwComp, AugLocal, PCALM and ePC are the winners of experiment=all_rules.
      Each of the others is the best of eight between 0.0003 and 0.3 on the validation split.
    tuned: {BP: 0.00118, FA: 0.00118, DFA: 0.00118, sDFA: 0.00534, DRTP: 0.00534, noisyDFA: 0.00118,
      uSF: 0.00118, frSF: 0.00293, brSF: 0.00118, WM: 0.00118, F3: 0.0099, NDFA: 0.00118,
      FDFA: 0.000422, PEPITA: 0.00118, local: 0.00118, predsim: 0.00118, DTP: 0.000422, SoftHebb: 0.107,
      NP: 0.000422, MeZO: 0.00293, shallow: 0.0528, AugLocal: 0.00133, PC: 0.000562, PCALM: 0.000562,
      ePC: 0.001, EP: 0.001, FF: 0.001, CwComp: 0.00133}
    borrowed: {default: 0.00118}
  fashion_mnist-small_mlp-plain_sgd:
    settings: ['dataset=fashion_mnist model=small_mlp optimizer=plain_sgd model.hidden=[128,128]
        model.activation=tanh scheduler=linear epochs=10 batch_size=128']
    note: The winner of experiment=all_rules.
    tuned: {MeZO: 0.00178}
    borrowed: {default: 0.1}
  fashion_mnist-small_mlp-adamw:
    settings: ['dataset=fashion_mnist model=small_mlp optimizer=adamw model.hidden=[128,128]
        model.activation=tanh scheduler=linear epochs=10 batch_size=128']
    note: Each is the best of eight rates between 0.0003 and 0.3 on the validation split.
    tuned: {KP: 0.00293, DKP: 0.00118}
    borrowed: {default: 0.001}
  fashion_mnist-resmlp-adam:
    settings: [dataset=fashion_mnist model=resmlp optimizer=adam]
    also_for: [mnist-resmlp-adam]
    note: The winners of experiment=depth at depth 32, after one epoch. ePC takes BP's.
    borrowed: {BP: 0.1, FA: 0.01, DFA: 0.1, DRTP: 0.01, PEPITA: 0.00316, AugLocal: 0.1, PC: 0.1,
      ePC: 0.1, shallow: 10.0, default: 0.0316}
  tour:
    settings: [experiment=tour]
    note: Version 0.3.0 chose the rates of BP, FA, DFA, local, PC, FF, NP, shallow by `search`.
    search: lr=1e-3,3e-3,1e-2,3e-2,0.1,0.3,1,3,10,30,100,300 seed=0,1,2
    tuned: {BP: 0.03, FA: 0.01, DFA: 0.01, local: 0.1, NP: 0.01, shallow: 30.0, PC: 0.01,
      FF: 0.01}
    borrowed: {default: 0.01}
  best_cifar10:
    settings: [experiment=best_cifar10]
    note: The better of 0.003 and 0.01 on the validation split, after trials of four epochs
      that also chose lr_scale. At its mode.rate, PC tried only 0.003. CwComp has changed
      since.
    search: lr=3e-3,1e-2
    tuned: {BP: 0.003, FA: 0.003, DFA: 0.01, DRTP: 0.003, local: 0.003, NDFA: 0.01, shallow: 0.003}
    borrowed: {CwComp: 0.01, default: 0.003}
  best_text:
    settings: [experiment=best_text dataset.path=data/tinyshakespeare.txt]
    note: BP, DFA, local and shallow each tried three rates for one epoch of Tiny Shakespeare.
    borrowed: {default: 0.01}
  deep_cifar10:
    settings: [experiment=deep_cifar10]
    note: In bf16, BP's is the better of 0.005 and 0.01 on the validation split. DFA, DRTP
      and shallow tried four rates or more with subset=10000 epochs=2.
    borrowed: {shallow: 0.1, default: 0.01}
  deep_text:
    settings: [experiment=deep_text dataset.path=data/tinyshakespeare.txt]
    note: Each rule tried three rates under AdamW, with subset=6000 epochs=1. Only shallow
      has tried higher ones.
    borrowed: {shallow: 0.03, default: 0.01}
  drtp_cifar10_short:
    settings: [experiment=drtp_cifar10_short]
    paper: Frenkel, Lefebvre and Bol
    note: Chosen with val_fraction=0.1, on a JPEG copy of the training images. Which rates
      were tried was not recorded.
    search: lr=search val_fraction=0.1
    tuned: {BP: 0.0003, FA: 0.0003, DFA: 0.0001, DRTP: 0.001}
    borrowed: {default: 0.0003}
  ndfa_cifar10:
    settings: [experiment=ndfa_cifar10]
    paper: Lin et al.
    note: Chosen on the validation split. Which rates were tried was not recorded.
    tuned: {BP: 0.001, DFA: 0.003, DKP: 0.003, FDFA: 0.003, NDFA: 0.003}
    borrowed: {default: 0.003}
  biotorch_cifar10:
    settings: [experiment=biotorch_cifar10]
    paper: Sanfiz and Akrout
    published: {FA: 0.001}
    borrowed: {default: 0.001}
  drtp_cifar10:
    settings: [experiment=drtp_cifar10]
    paper: Frenkel, Lefebvre and Bol
    note: The authors' rates for FA, DFA and shallow are not known, and these are untuned.
    published: {BP: 1.5e-05, sDFA: 5.0e-05, DRTP: 0.00015}
    borrowed: {shallow: 0.00015, default: 1.5e-05}
  drtp_cifar10_conv:
    settings: [experiment=drtp_cifar10_conv]
    paper: Frenkel, Lefebvre and Bol
    note: The authors' rates for FA, DFA and shallow are not known, and these are untuned.
    published: {BP: 0.00015, sDFA: 1.5e-05, DRTP: 5.0e-05}
    borrowed: {shallow: 0.00015, default: 5.0e-05}
  drtp_mnist:
    settings: [experiment=drtp_mnist]
    paper: Frenkel, Lefebvre and Bol
    published: {BP: 0.00015, FA: 0.0005, DFA: 0.00015, sDFA: 0.0005, DRTP: 0.00015, shallow: 0.015}
    borrowed: {default: 0.00015}
  drtp_mnist_conv:
    settings: [experiment=drtp_mnist_conv]
    paper: Frenkel, Lefebvre and Bol
    published: {BP: 0.0005, FA: 5.0e-05, DFA: 5.0e-05, sDFA: 0.00015, DRTP: 0.00015, shallow: 0.005}
    borrowed: {default: 0.0005}
  drtp_mnist_conv_frozen:
    settings: [experiment=drtp_mnist_conv_frozen]
    paper: Frenkel, Lefebvre and Bol
    published: {BP: 5.0e-05, FA: 0.00015, DFA: 5.0e-05, sDFA: 0.0005, DRTP: 0.0005, shallow: 0.005}
    borrowed: {default: 5.0e-05}
  drtp_mnist_fc2:
    settings: [experiment=drtp_mnist_fc2]
    paper: Frenkel, Lefebvre and Bol
    published: {BP: 0.0005, FA: 0.00015, DFA: 0.0005, sDFA: 0.0005, DRTP: 0.00015, shallow: 0.005}
    borrowed: {default: 0.0005}
  drtp_synthetic:
    settings: [experiment=drtp_synthetic dataset=synth_classification, experiment=drtp_synthetic
        dataset=synth_regression]
    paper: Frenkel, Lefebvre and Bol
    published: {BP: 0.0005, FA: 0.0005, DFA: 0.0005, sDFA: 0.0005, DRTP: 0.0005, shallow: 0.0005}
    borrowed: {default: 0.0005}
  dtp_mnist:
    settings: [experiment=dtp_mnist]
    paper: Meulemans et al.
    published: {DTP: 0.000282}
    borrowed: {default: 0.000282}
  fdfa_mnist:
    settings: [experiment=fdfa_mnist]
    paper: Bacho and Chu
    published: {FDFA: 0.0001}
    borrowed: {default: 0.0001}
  ff_mnist:
    settings: [experiment=ff_mnist]
    paper: Löwe's code
    published: {FF: 0.001}
    borrowed: {default: 0.001}
  local_mnist:
    settings: [experiment=local_mnist]
    paper: Nøkland and Eidnes
    published: {local: 0.0005, predsim: 0.0005}
    borrowed: {default: 0.0005}
  pc_mnist:
    settings: [experiment=pc_mnist]
    paper: Pinchetti et al.
    published: {PC: 0.000297}
    borrowed: {default: 0.000297}
  pepita_mnist:
    settings: [experiment=pepita_mnist]
    paper: Dellaferrera and Kreiman
    published: {PEPITA: 0.1}
    borrowed: {default: 0.1}
  photonic_mnist:
    settings: [experiment=photonic_mnist]
    paper: Filipovich et al.
    published: {noisyDFA: 0.01}
    borrowed: {default: 0.01}
  softhebb_cifar10:
    settings: [experiment=softhebb_cifar10]
    paper: Journé et al.
    published: {SoftHebb: 0.001}
    borrowed: {default: 0.001}
  biotorch_mnist:
    settings: [experiment=biotorch_mnist]
    paper: Sanfiz and Akrout
    note: It has the optimizer's default rate, which is untuned.
  pcalm_fashion_mnist:
    settings: [experiment=pcalm_fashion_mnist]
    paper: Sakana AI's PC-ALM
    published: {BP: 0.001, PC: 0.001, PCALM: 0.001}
    borrowed: {default: 0.001}
