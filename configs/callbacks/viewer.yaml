defaults:
  - default
  - _self_

viewer:
  _target_: lightsplat.callbacks.LiveViewer
  host: ${default:} # the address to listen on; anyone who reaches it sees the scene
  port: ${default:} # the next free one is taken if it is in use
  every_seconds: ${default:} # the least time between updates
