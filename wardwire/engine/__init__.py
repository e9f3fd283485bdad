"""The store, intake, triggers, schedule, outbox, replay and the model registry."""
