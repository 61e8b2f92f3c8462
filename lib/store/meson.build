store_dependencies = [dependency('threads'), dependency('libsodium'), dependency('libxxhash')]
store_found = true
foreach name : ['liburing', 'hiredis']
  store_dependencies += dependency(name, required: get_option('store'))
  store_found = store_found and store_dependencies[-1].found()
endforeach

store_sources = files(
  # With no I/O
  'faults.c', 'format.c', 'policy.c', 'protocol.c', 'space.c', 'stats.c',
  # A node: the tiers in this process
  'disk.c', 'disk_move.c', 'evict.c', 'index.c', 'lease.c', 'load.c', 'node.c', 'ring.c',
  'writer.c',
  # Serving it
  'server.c', 'verbs.c',
  # Other nodes
  'cluster.c', 'exchange.c', 'fetch.c', 'registry.c', 'route.c',
  # Calls
  'api.c', 'call.c', 'change.c', 'deadline.c', 'job.c', 'lookup.c', 'piece.c', 'put.c', 'read.c',
  'session.c', 'spans.c', 'store.c',
  # libkvferry keeps these to itself, so this library has its own copy.
  '../base/bytes.c', '../base/map.c', '../base/reason.c', '../base/text.c',
  '../system/socket.c', '../system/thread.c')
