"""The pynetdicom configuration that the SCP and the SCU share."""

from pynetdicom import AE, _config

from oncontour_core.imaging.dicom.encoding import IMPLEMENTATION_CLASS_UID, MANUFACTURER

MAX_PDU_BYTES = 2**20
VERIFICATION_SOP_CLASS = "1.2.840.10008.1.1"

_MAX_CONNECT_SECONDS = 10

# Both are documented options, despite the module's name.
_config.LOG_HANDLER_LEVEL = "none"  # its handlers format every message, even if none is logged
_config.UNRESTRICTED_STORAGE_SERVICE = True  # a patient's export also has private SOP classes


def create_application_entity(ae_title: str, *, timeout_seconds: float) -> AE:
    """Return an AE with oncontour's implementation UID, PDU size and all timeouts set."""
    entity = AE(ae_title)
    entity.implementation_class_uid = IMPLEMENTATION_CLASS_UID
    entity.implementation_version_name = MANUFACTURER
    entity.maximum_pdu_size = MAX_PDU_BYTES
    entity.acse_timeout = entity.dimse_timeout = entity.network_timeout = timeout_seconds
    entity.connection_timeout = min(timeout_seconds, _MAX_CONNECT_SECONDS)
    return entity
