# Stand-ins for the tests of the doctor, which link them into a folder under the names they need.
foreach name : ['fake_libcuda', 'scripted_plugin']
  shared_module(name, name + '.c', name_prefix: '', include_directories: public_includes)
endforeach
