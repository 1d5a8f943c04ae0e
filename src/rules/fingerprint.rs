//! Keyed hashes, which stand in for client keys everywhere.

use std::net::IpAddr;

use siphasher::sip::SipHasher13;
use siphasher::sip128::SipHasher24;

/// Clients choose their keys, so these hashes are keyed: none can aim at another's counter, and
/// a fingerprint in a log or a store does not give the key away.
///
/// Fingerprints are stored. Changing how they are made needs a new format version.
#[derive(Clone, Copy)]
pub(crate) struct Fingerprinter {
    /// Each kind has a key of its own, so a header cannot be made to look like an address.
    value: SipHasher13,
    address: SipHasher13,
    tuple: SipHasher13,
}

impl Fingerprinter {
    pub fn new(secret: &[u8]) -> Self {
        let [value, address, tuple] = [1, 2, 3].map(|kind| {
            SipHasher13::new_with_key(&SipHasher24::new_with_keys(kind, 0).hash(secret).as_bytes())
        });
        Self { value, address, tuple }
    }

    #[inline]
    pub fn value(&self, value: &[u8]) -> u64 {
        self.value.hash(value)
    }

    /// An IPv6 client has a whole /64 to choose from, so that is what counts.
    pub fn address(&self, address: IpAddr) -> u64 {
        match address.to_canonical() {
            IpAddr::V4(address) => self.address.hash(&address.octets()),
            IpAddr::V6(address) => self.address.hash(&address.octets()[..8]),
        }
    }

    /// Adds `part` to the fingerprint of a tuple, which starts as its first part.
    #[inline]
    pub fn join(&self, tuple: Option<u64>, part: u64) -> u64 {
        tuple.map_or(part, |tuple| {
            self.tuple.hash([tuple.to_le_bytes(), part.to_le_bytes()].as_flattened())
        })
    }

    /// The same for equal secrets, and of no use in finding one.
    pub fn check_value(&self) -> u64 {
        self.tuple.hash(b"check")
    }
}

/// Stands for a name the same way in every process, whatever its secret.
pub(super) fn stable_id(identity: &str) -> u64 {
    SipHasher13::new().hash(identity.as_bytes())
}
