avx2_flags = ['-mavx2', '-mfma', '-mf16c', '-mbmi2']
avx512_flags = [avx2_flags, '-mavx512f', '-mavx512bw', '-mavx512dq', '-mavx512vl']
amx_flags = ['-mamx-tile', '-mamx-bf16', '-mamx-int8']

if not cc.has_multi_arguments(avx512_flags, '-mavxvnni', '-mavx512vnni', '-mavx512bf16', amx_flags)
  warning('The CPU plugin gets only its portable tier: the others need gcc 11 or clang 12.')
  subdir_done()
endif

avx2_args = [avx2_flags, '-DCPU_VECTOR_HEADER="backends/cpu/x86/avx2.h"']
avx512_args = [
  avx512_flags,
  # On these cores vpermps waits for the old value of its result, unless gcc clears it.
  cc.get_supported_arguments('-mtune=sapphirerapids'),
  '-mprefer-vector-width=512',
  '-DCPU_VECTOR_HEADER="backends/cpu/x86/avx512.h"',
]
both_widths = [cpu_vector_sources, files('adam.c', 'fixed.c', 'rounded.c')]
with_vnni = files('fixed.c', 'vnni.c')
cpu_parts += {
  'avx2': {'sources': [both_widths, files('avx2_bytes.c', 'avx2_rounded.c')], 'args': avx2_args},
  'avxvnni': {'sources': with_vnni, 'args': [avx2_args, '-mavxvnni']},
  'avx512': {'sources': [both_widths, files('../vector/byte_dots.c', 'avx512_gather.c')], 'args': avx512_args},
  'avx512vnni': {'sources': with_vnni, 'args': [avx512_args, '-mavx512vnni']},
  'avx512bf16': {'sources': files('avx512_bf16.c'), 'args': [avx512_args, '-mavx512bf16']},
  'amx': {'sources': files('amx.c', 'amx_dots.c'), 'args': [avx512_args, '-mavx512vbmi', amx_flags]},
}
cpu_tiers += ['avx2', 'avxvnni', 'avx512', 'avx512bf16', 'amx']
cpu_tier_choice = files('tiers.c')
