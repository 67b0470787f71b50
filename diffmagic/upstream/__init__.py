"""The statements that lead from the parameters to a cell. They are read, and run again only if the user asks."""
