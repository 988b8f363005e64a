//! The C library's user database, with whatever nsswitch.conf puts behind it. These calls block.

#![allow(unsafe_code)]

use std::ffi::{CStr, CString, c_char, c_int};
use std::mem::MaybeUninit;
use std::{io, ptr};

const USER_RECORD_BYTES_MAX: usize = 64 << 10;
/// A group's record lists its members.
const GROUP_RECORD_BYTES_MAX: usize = 4 << 20;
/// Linux's `NGROUPS_MAX`.
const GROUPS_MAX: usize = 65_536;

/// A user's name and primary group.
fn user(uid: u32) -> io::Result<Option<(CString, u32)>> {
    let mut strings: Vec<c_char> = vec![0; USER_RECORD_BYTES_MAX];
    let (mut record, mut found) = (MaybeUninit::<libc::passwd>::uninit(), ptr::null_mut());
    // SAFETY: each pointer is to memory that we own and may write, and the length is that of `strings`.
    let status = unsafe {
        libc::getpwuid_r(uid, record.as_mut_ptr(), strings.as_mut_ptr(), strings.len(), &mut found)
    };
    match status {
        0 if !found.is_null() => {
            // SAFETY: `found` points to `record`, which has been filled in. Its name is a C string in `strings`.
            Ok(Some(unsafe { (CStr::from_ptr((*found).pw_name).into(), (*found).pw_gid) }))
        }
        0 => Ok(None),
        // getpwuid(3) lists ENOENT for "not found" too, but it is also what a stopped sssd gives.
        error => Err(io::Error::from_raw_os_error(error)),
    }
}

pub fn user_name(uid: u32) -> Option<String> {
    Some(user(uid).ok()??.0.to_string_lossy().into_owned())
}

/// The id of the user with this name, if the database answers and has one.
pub fn user_id(name: &str) -> Option<u32> {
    let (name, mut strings) = (CString::new(name).ok()?, vec![0; USER_RECORD_BYTES_MAX]);
    let (mut record, mut found) = (MaybeUninit::<libc::passwd>::uninit(), ptr::null_mut());
    // SAFETY: `name` is a C string, the rest is as in `user`, and `found` is null or points to `record`, filled in.
    unsafe {
        libc::getpwnam_r(name.as_ptr(), record.as_mut_ptr(), strings.as_mut_ptr(), strings.len(), &mut found);
        found.as_ref().map(|user| user.pw_uid)
    }
}

/// The id of the group with this name, if the database answers and has one.
pub fn group_id(name: &str) -> Option<u32> {
    let (name, mut strings) = (CString::new(name).ok()?, vec![0; GROUP_RECORD_BYTES_MAX]);
    let (mut record, mut found) = (MaybeUninit::<libc::group>::uninit(), ptr::null_mut());
    // SAFETY: as in `user_id`.
    unsafe {
        libc::getgrnam_r(name.as_ptr(), record.as_mut_ptr(), strings.as_mut_ptr(), strings.len(), &mut found);
        found.as_ref().map(|group| group.gr_gid)
    }
}

/// Every group of a user, or `None` if there is no such user.
pub fn groups_of(uid: u32) -> io::Result<Option<Vec<u32>>> {
    let Some((name, primary)) = user(uid)? else { return Ok(None) };
    let (mut groups, mut count) = (vec![0; GROUPS_MAX], GROUPS_MAX as c_int);
    // SAFETY: `name` is a C string, and `groups` has room for `count` ids.
    if unsafe { libc::getgrouplist(name.as_ptr(), primary, groups.as_mut_ptr(), &mut count) } < 0 {
        return Err(io::Error::other("cannot list the user's groups"));
    }
    groups.truncate(count as usize);
    Ok(Some(groups))
}
