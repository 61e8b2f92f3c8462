sources += files('chunk.c', 'claim.c', 'core.c', 'cover.c', 'flat.c', 'group.c', 'lane.c',
                 'letters.c', 'link.c', 'raw.c', 'recv.c', 'region_index.c', 'regions.c',
                 'repeats.c', 'report.c', 'send.c', 'serve.c', 'tally.c', 'terms.c', 'transfer.c',
                 'verdict.c')
