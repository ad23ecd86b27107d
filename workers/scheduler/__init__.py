"""The scheduler service: it leads or stands by, and only the leader writes the journal."""
