//! A mark among the rows that keeps a store from being served.

use super::{Caching, Store, StoreError};

/// The key of the hold. No table of the metadata server begins with a zero.
pub(super) const HOLD_KEY: &[u8] = b"\0hold";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Hold {
    /// A restore has begun and not ended.
    Restoring = 1,
    /// The database was seen to lack commits that it had acknowledged.
    Behind = 2,
}

impl From<Hold> for StoreError {
    fn from(hold: Hold) -> Self {
        match hold {
            Hold::Restoring => Self::HalfRestored,
            Hold::Behind => Self::Behind,
        }
    }
}

impl Store {
    pub async fn hold(&self) -> Result<Option<Hold>, StoreError> {
        let hold =
            |value: &[u8]| if value == [Hold::Restoring as u8] { Hold::Restoring } else { Hold::Behind };
        Ok(self.get(HOLD_KEY).await?.as_deref().map(hold))
    }

    /// Queues a batch that sets or lifts the hold.
    pub fn set_hold(&self, hold: Option<Hold>) {
        let mut transaction = self.begin();
        match hold {
            Some(hold) => transaction.put(HOLD_KEY, vec![hold as u8].into(), Caching::Keep),
            None => transaction.delete(HOLD_KEY),
        }
        transaction.commit();
    }
}
