"""Each kind of request as a plan, and as the function that does one piece of it anywhere."""
