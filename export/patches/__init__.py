"""Every patch that export makes to another library."""
