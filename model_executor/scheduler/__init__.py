"""Which requests run in the next step, and which cache pages they hold. Nothing here touches a device."""
