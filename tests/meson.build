cmocka = dependency('cmocka', required: get_option('tests'))
summary('tests', cmocka.found() ? 'built' : 'left out: needs libcmocka-dev and -Dtests=auto')
if not cmocka.found()
  subdir_done()
endif

test_data = meson.current_source_dir() / 'data'

if windows
  if hip_targets.length() > 0
    subdir('backends/hip')
  endif
  subdir('windows')
  subdir_done()
endif

subdir('common')
subdir('core')
subdir('backends')
subdir('checkpoint')
subdir('check')
subdir('cli')
subdir('fuzz')
subdir('faults')
subdir('emulated')
