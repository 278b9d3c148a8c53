"""Looking at finished Gaussians: from a checkpoint or a file to pictures and videos."""
