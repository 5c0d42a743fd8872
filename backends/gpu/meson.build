# Each GPU plugin compiles these itself, since GPU_STEP_TENSORS differs between them.
gpu_planner_sources = files(
  'codebook.c',
  'plan.c',
  'plan_codec.c',
  'plan_int8.c',
  'plan_matmul.c',
  'plan_optimizer.c',
  'plan_rounded.c',
)
gpu_self_test_sources = files('self_test.c')

# The portable kernels, one source per family.
gpu_kernel_sources = {}
foreach family : ['codec', 'int8', 'matmul', 'optimizer']
  gpu_kernel_sources += {family: files('kernels' / family + '.cl')}
endforeach
