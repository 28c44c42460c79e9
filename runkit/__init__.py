"""What every run needs: settings, commands, devices, a run directory and one training loop."""
