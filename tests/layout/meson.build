# For any area's tests.
scene_sources = files('oracle.c', 'scene.c')

check_tests += {'layout': scene_sources + files('property.c', 'suite.c', '../../lib/wire/layouts.c')}
