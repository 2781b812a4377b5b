"""Power and energy from a Redfish service: the BMC of a node or switch, or a rack PDU."""
