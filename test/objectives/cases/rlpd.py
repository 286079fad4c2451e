TINY = {"critics": 3, "critic_updates": 2}
