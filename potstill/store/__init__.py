"""Finished work, kept under keys made from settings and content digests, and shared by all of a user's runs."""

from potstill.store.cache import KINDS, PAID_KIND, Store
from potstill.store.digests import file_sha256, folder_hashes, make_key
from potstill.store.files import locked, replacing
from potstill.store.shards import Rows

__all__ = ["KINDS", "PAID_KIND", "Rows", "Store", "file_sha256", "folder_hashes", "locked", "make_key", "replacing"]
