//! The C library's user database, with whatever nsswitch.conf puts behind it. These calls block.

use std::ffi::CString;
use std::io;

use nix::unistd::{Gid, Group, User, getgrouplist};

pub fn user_name(uid: u32) -> Option<String> {
    Some(User::from_uid(uid.into()).ok()??.name)
}

/// The id of the user with this name, if the database answers and has one.
pub fn user_id(name: &str) -> Option<u32> {
    Some(User::from_name(name).ok()??.uid.as_raw())
}

/// The id of the group with this name, if the database answers and has one.
pub fn group_id(name: &str) -> Option<u32> {
    Some(Group::from_name(name).ok()??.gid.as_raw())
}

/// Looks up all groups of a user. Returns `None` if there is no such user.
pub fn groups_of(uid: u32) -> io::Result<Option<Vec<u32>>> {
    // getpwuid(3) lists ENOENT for "not found" too, but it is also what a stopped sssd gives. So it stays an error.
    let Some(user) = User::from_uid(uid.into())? else { return Ok(None) };
    // The name has been made valid text. Under that other name the user would seem to be in no group.
    if user.name.contains(char::REPLACEMENT_CHARACTER) {
        return Err(io::Error::other("the user's name is not UTF-8"));
    }
    let groups = getgrouplist(&CString::new(user.name)?, user.gid)?;
    Ok(Some(groups.into_iter().map(Gid::as_raw).collect()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn root_is_known_and_a_stranger_is_not() {
        assert_eq!(
            (user_name(0).as_deref(), user_id("root"), group_id("root")),
            (Some("root"), Some(0), Some(0))
        );
        assert!(groups_of(0).unwrap().unwrap().contains(&0));
        assert_eq!(
            (user_id("no such user"), user_id("ro\0ot"), group_id("no such group")),
            (None, None, None)
        );
        assert_eq!(groups_of(0x7abc_def0).unwrap(), None);
    }
}
