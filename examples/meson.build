executable('multiply', 'multiply.c', dependencies: checkpoint_dep)
executable('train', 'train.c', dependencies: [kbit_dep, libm])
