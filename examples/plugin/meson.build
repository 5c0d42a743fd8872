# A project of its own: copy this folder, and build it against an installed kbit.
project('kbit-example', 'c', version: '1.0', default_options: ['c_std=c11', 'buildtype=release'])

kbit = dependency('kbit')

shared_module(
  'kbit-example',
  'plugin.c',
  name_prefix: '',
  # A fused multiply-add would round the nested scales differently from every other backend.
  c_args: '-ffp-contract=off',
  # The header alone: a plugin links nothing from libkbit.
  dependencies: kbit.partial_dependency(compile_args: true, includes: true),
  link_args: meson.get_compiler('c').get_supported_link_arguments('-Wl,--no-undefined'),
  gnu_symbol_visibility: 'hidden',
  install: true,
  # pkg-config escapes spaces.
  install_dir: kbit.get_variable('plugindir').replace('\\ ', ' '),
)
