from config.config import *  # noqa: F403
