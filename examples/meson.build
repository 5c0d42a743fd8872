executable('multiply', 'multiply.c', dependencies: checkpoint_dep)
