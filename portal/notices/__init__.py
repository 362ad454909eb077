"""Email, Slack and webhooks, through an outbox written in the transaction of the event."""
