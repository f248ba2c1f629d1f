"""Two services, each with its own database, that run one saga over RabbitMQ or NATS."""
