# Add your own as +callbacks.NAME._target_=CLASS. Set one to null to leave it out.
renders:
  _target_: lightsplat.callbacks.RenderLogger
  views: ${default:} # how many views to log at each validation
