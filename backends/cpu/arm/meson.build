dotprod_flag = '-march=armv8.2-a+dotprod'
bfdot_flag = '-march=armv8.2-a+bf16'

if host_machine.system() != 'linux' or host_machine.endian() != 'little'
  warning('The CPU plugin gets only its portable tier: on Arm the others need little-endian Linux.')
  subdir_done()
elif not cc.has_argument(bfdot_flag) or not cc.has_header_symbol('asm/hwcap.h', 'HWCAP2_BF16')
  warning(
    'The CPU plugin gets only its portable tier:',
    'the others need gcc 11 or clang 12, and the headers of Linux 5.6.',
  )
  subdir_done()
endif

neon_args = [
  '-DCPU_VECTOR_HEADER="backends/cpu/arm/neon.h"',
  # In-order cores need gcc's scheduling, whose default way hoists work until registers spill.
  cc.get_supported_arguments('--param=sched-pressure-algorithm=1'),
]
cpu_parts += {
  'neon': {
    'sources': [
      cpu_any_width_sources,
      files('../vector/byte_dots.c', 'neon_codec4.c', 'neon_int8.c', 'neon_product.c'),
    ],
    'args': neon_args,
  },
  'dotprod': {'sources': files('dotprod.c'), 'args': [neon_args, dotprod_flag]},
  'bfdot': {'sources': files('bfdot.c'), 'args': [neon_args, bfdot_flag]},
}
cpu_tiers += ['neon', 'dotprod', 'bfdot']
cpu_tier_choice = files('tiers_linux.c')
