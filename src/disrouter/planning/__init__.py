"""What a run still has to do, and what that will take, with no pool model loaded."""
