"""The errors of training that a user can act on."""

from ray_wds.base.errors import UserError


class CheckpointError(UserError, ValueError):
    """A checkpoint is missing, damaged, too new, or from another model or data set."""


class DamagedCheckpoint(CheckpointError):
    """The file could be read, but is cut short or altered."""


class PreemptedError(UserError, RuntimeError):
    """Ray's workers stopped on SIGTERM. To Ray it is a failure, after which it may restart them."""


# Their messages say it all, so the command line shows them without a traceback.
USER_ERRORS = (UserError, FloatingPointError)
