//! Damaged data handles.

use fanfs_rt::rng::{pick, random};
use fanfs_testkit::fuzz::{damaged, rounds};

use crate::{ClusterId, DataHandle, HandleKey, Secret};

fn secret() -> Secret {
    Secret::from_text(&[b's'; Secret::BYTES_MIN]).unwrap()
}

#[test]
fn data_handles() {
    let key = HandleKey::new(&secret(), ClusterId([1; 16]));
    rounds(1000, |_| {
        // Rightly signed, so that the fields behind the signature's check get their turn.
        let signed = key.sign_anything(|at| if at == 0 { 1 } else { pick(&[0, 1, 0xff, random()]) });
        if let Some(handle) = DataHandle::verify(&signed, &key) {
            assert_eq!(handle.sign(&key), signed);
        }
        let changed = damaged(&signed);
        assert!(changed == signed || DataHandle::verify(&changed, &key).is_none());
    });
}
