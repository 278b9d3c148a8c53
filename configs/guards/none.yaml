# No guards.
{}
