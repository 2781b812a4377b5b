"""The power of a PDU, of its outlets, or of a switch's supplies, over SNMP."""
