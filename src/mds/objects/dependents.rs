//! The index of the objects that are still read from an imported source, and each source's totals.
//!
//! It follows the data: an object is listed whatever has become of the names of its files. A store of release 0.1
//! has no such index, and gets it in the background.

use fanfs_control::{Original, Source};
use fanfs_layout::ObjectId;
use xxhash_rust::xxh3::xxh3_64;

use super::indexes::objects_after;
use crate::error::FsError;
use crate::limits::PAGE_ROWS;
use crate::schema::{
    DEPENDENTS, DEPENDENTS_INDEXED, Dependent, IndexedDependents, OBJECTS, Object, Row, SOURCE_USAGE,
    SourceFile, SourceUsage,
};
use crate::txn::Txn;

fn source_number(source: &Source) -> u64 {
    xxh3_64(source.address())
}

fn dependent_of(object: &Object) -> Option<(&Source, Dependent)> {
    let Original { source, path, stamp, .. } = object.original()?;
    Some((source, Dependent { file: SourceFile::of(source, path, stamp), object: object.id }))
}

fn row_of(source: &Source, dependent: Dependent) -> Row<Dependent> {
    DEPENDENTS.at((source_number(source), dependent.file, dependent.object))
}

pub fn source_usage(txn: &mut Txn, source: &Source) -> Result<Option<SourceUsage>, FsError> {
    txn.get(&SOURCE_USAGE.at(source_number(source)))
}

/// Gives the next page of a source's dependents. Those of one file follow each other.
pub fn dependents(
    txn: &mut Txn,
    source: &Source,
    after: Option<Dependent>,
) -> Result<Vec<Dependent>, FsError> {
    let all = DEPENDENTS.under(source_number(source));
    txn.scan(&after.map_or(all.clone(), |last| all.after(&row_of(source, last))), PAGE_ROWS)
}

pub fn dependents_of_file(
    txn: &mut Txn,
    source: &Source,
    file: SourceFile,
) -> Result<Vec<Dependent>, FsError> {
    txn.scan_all(&DEPENDENTS.under_both((source_number(source), file)))
}

pub(super) fn index_dependent(
    txn: &mut Txn,
    old: Option<&Object>,
    new: Option<&Object>,
) -> Result<(), FsError> {
    let [was, is] = [old, new].map(|object| Some((dependent_of(object?)?, object?.length)));
    if was == is {
        return Ok(());
    }
    // An older store's object may not be listed yet.
    if let Some(((source, dependent), length)) = was
        && txn.get(&row_of(source, dependent))?.is_some()
    {
        txn.delete(&row_of(source, dependent));
        count_in_source(txn, source, length, -1)?;
    }
    if let Some(((source, dependent), length)) = is {
        txn.put(&row_of(source, dependent), &dependent);
        count_in_source(txn, source, length, 1)?;
    }
    Ok(())
}

fn count_in_source(txn: &mut Txn, source: &Source, length: u64, change: i64) -> Result<(), FsError> {
    let row = SOURCE_USAGE.at(source_number(source));
    let (bytes, objects) = txn.get_for_update(&row)?.map_or((0, 0), |it| (it.bytes, it.objects));
    let usage = SourceUsage {
        source: source.clone(),
        bytes: bytes.saturating_add_signed(change * length as i64),
        objects: objects.saturating_add_signed(change),
    };
    txn.set(&row, (usage.objects > 0).then_some(&usage));
    Ok(())
}

/// Lists one page of the objects that are older than the index, and says whether there may be more. A store that has
/// never had an import needs no look.
pub fn index_older_dependents(txn: &mut Txn, has_imports: bool) -> Result<bool, FsError> {
    let after = match txn.get_for_update(&DEPENDENTS_INDEXED.at(()))? {
        Some(IndexedDependents::Whole) => return Ok(false),
        Some(IndexedDependents::UpTo(last)) => last,
        None if has_imports => ObjectId::default(),
        None => return Ok(false),
    };
    let page = objects_after(txn, after, PAGE_ROWS)?;
    let imported = || page.iter().filter_map(dependent_of);
    txn.preload(imported().map(|(_, dependent)| OBJECTS.at(dependent.object)))?;
    txn.preload(imported().map(|(source, dependent)| row_of(source, dependent)))?;
    for (_, Dependent { object, .. }) in imported() {
        if let Some(object) = txn.find_object(object)?
            && let Some((source, dependent)) = dependent_of(&object)
            && txn.get(&row_of(source, dependent))?.is_none()
        {
            index_dependent(txn, None, Some(&object))?;
        }
    }
    // A short page is the last: busy clients would always have added one more object.
    let last = page.get(PAGE_ROWS - 1);
    txn.put(
        &DEPENDENTS_INDEXED.at(()),
        &last.map_or(IndexedDependents::Whole, |last| IndexedDependents::UpTo(last.id)),
    );
    Ok(last.is_some())
}
