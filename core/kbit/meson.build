# libkbit looks for plugins in kbit/ beside itself, so the build tree gets links there. They are made
# at set-up, so that building a plugin's own target is enough.
foreach plugin : plugins
  configure_file(
    output: import('fs').name(plugin.full_path()),
    command: ['ln', '-sfr', plugin.full_path(), '@OUTPUT@'],
  )
endforeach
