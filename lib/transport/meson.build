sources += files('channel.c', 'flow.c', 'flow_in.c', 'flow_out.c', 'local.c', 'shm.c',
                 'shm_meet.c', 'shm_read.c', 'shm_share.c', 'shm_tune.c', 'tcp.c', 'tcp_stream.c')

subdir('rdma')
