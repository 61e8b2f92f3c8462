world_sources = files('application.c', 'network.c', 'rules.c', 'world.c')
world_dep = declare_dependency(
  link_whole: static_library('world', world_sources, 'allocate.c', dependencies: support_dep),
  dependencies: [allocations_dep, support_dep])

executable('simulate', 'main.c', dependencies: world_dep)
test('simulator', executable('test-simulator', 'suite.c', dependencies: [world_dep, test_dep]),
     timeout: 600)
fuzz_targets += {'protocol': files('fuzz_protocol.c') + world_sources}

# The same program, with one file of the core replaced by a copy that lacks one safeguard.
foreach name, change : {
  'confirmation': ['recv.c', '!intake->unmoved && intake->confirmed', '!intake->unmoved'],
  'use-generation': ['recv.c', 'use = transfer->id', 'use = transfer->room'],
  'layout-generation': ['claim.c', 'claim->terms->generation != edition_generation(core->edition)',
                        'core && !claim->terms->plan'],
}
  mutant = custom_target('without-' + name,
    input: ['mutate.py', '../../lib/room' / change[0]],
    output: 'without-' + name + '.c',
    command: [find_program('python3'), '@INPUT@', '@OUTPUT@', change[1], change[2]])
  executable('simulate-without-' + name, 'main.c', mutant, dependencies: world_dep)
endforeach
