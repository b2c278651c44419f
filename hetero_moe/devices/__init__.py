"""The devices. A model sees `ops.Ops`, and the engine sees `device.Device`. Nothing here knows a model."""
