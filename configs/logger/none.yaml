# Logs nothing.
{}
