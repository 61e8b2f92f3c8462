foreach name : ['minimal', 'reshard']
  executable(name, name + '.c', dependencies: [kvferry_dep, dependency('threads')])
endforeach
