fake_cuda = shared_library('cuda', 'context.c', 'kernel.c', 'mapping.c', 'memory.c', 'stream.c',
  soversion: 1,
  include_directories: [public_headers, private_headers, include_directories('../..')],
  dependencies: [cuda_headers_dep, dependency('threads'), cc.find_library('dl', required: false)],
  link_args: '-Wl,-Bsymbolic',
  override_options: 'b_lundef=false')
