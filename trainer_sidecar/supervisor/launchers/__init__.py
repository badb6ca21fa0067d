"""The launchers, which turn the user's command into running ranks. `launcher.py` has their interface and picks one."""
