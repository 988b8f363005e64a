//! Ordered maps and sets for what mostly has an item or two, and now and then thousands.
//!
//! A few items lie in a sorted array, which needs no node for each and often no allocation at all. More go into a tree
//! whose copies share their nodes. So a copy takes a bounded time, whatever the size.

use std::ops::Bound;

use rpds::RedBlackTreeMapSync;
use smallvec::{Array, SmallVec};

/// The most items of an array.
const FEW_MAX: usize = 8;

/// A map that holds as many items inline as `Inline` has.
#[derive(Clone)]
pub struct SmallMap<K: Ord + Clone, V: Clone, Inline: Array<Item = (K, V)> = [(K, V); 1]>(
    Items<K, V, Inline>,
);

#[derive(Clone)]
enum Items<K: Ord + Clone, V: Clone, Inline: Array<Item = (K, V)>> {
    Few(SmallVec<Inline>),
    Many(RedBlackTreeMapSync<K, V>),
}

#[derive(Clone)]
pub struct SmallSet<T: Ord + Clone>(SmallMap<T, (), [(T, ()); 4]>);

impl<K: Ord + Clone, V: Clone, Inline: Array<Item = (K, V)>> Default for SmallMap<K, V, Inline> {
    fn default() -> Self {
        Self(Items::Few(SmallVec::new()))
    }
}

fn position<K: Ord, V>(items: &[(K, V)], key: &K) -> Result<usize, usize> {
    items.binary_search_by(|(other, _)| other.cmp(key))
}

impl<K: Ord + Clone, V: Clone, Inline: Array<Item = (K, V)>> SmallMap<K, V, Inline> {
    pub fn len(&self) -> usize {
        match &self.0 {
            Items::Few(items) => items.len(),
            Items::Many(tree) => tree.size(),
        }
    }

    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    pub fn get(&self, key: &K) -> Option<&V> {
        match &self.0 {
            Items::Few(items) => position(items, key).ok().map(|at| &items[at].1),
            Items::Many(tree) => tree.get(key),
        }
    }

    pub fn get_mut(&mut self, key: &K) -> Option<&mut V> {
        match &mut self.0 {
            Items::Few(items) => position(items, key).ok().map(|at| &mut items[at].1),
            Items::Many(tree) => tree.get_mut(key),
        }
    }

    pub fn contains_key(&self, key: &K) -> bool {
        self.get(key).is_some()
    }

    pub fn insert(&mut self, key: K, value: V) {
        match &mut self.0 {
            Items::Few(items) => match position(items, &key) {
                Ok(at) => items[at].1 = value,
                Err(at) if items.len() < FEW_MAX => items.insert(at, (key, value)),
                Err(_) => self.0 = Items::Many(items.drain(..).chain([(key, value)]).collect()),
            },
            Items::Many(tree) => tree.insert_mut(key, value),
        }
    }

    pub fn remove(&mut self, key: &K) -> Option<V> {
        match &mut self.0 {
            Items::Few(items) => position(items, key).ok().map(|at| items.remove(at).1),
            Items::Many(tree) => {
                let value = tree.get(key).cloned();
                tree.remove_mut(key);
                value
            }
        }
    }

    pub fn iter(&self) -> impl Iterator<Item = (&K, &V)> {
        self.starting_at(None)
    }

    /// Gives the items whose keys are not below `first`.
    pub fn iter_from(&self, first: K) -> impl Iterator<Item = (&K, &V)> {
        self.starting_at(Some(first))
    }

    fn starting_at(&self, first: Option<K>) -> impl Iterator<Item = (&K, &V)> {
        // The tree's iterator is large, so it is boxed.
        let (mut few, mut many) = match &self.0 {
            Items::Few(items) => {
                let start = first.map_or(0, |first| items.partition_point(|(key, _)| *key < first));
                (items[start..].iter(), None)
            }
            Items::Many(tree) => {
                let start = first.map_or(Bound::Unbounded, Bound::Included);
                ([].iter(), Some(Box::new(tree.range::<K, _>((start, Bound::Unbounded)))))
            }
        };
        std::iter::from_fn(move || match &mut many {
            None => few.next().map(|(key, value)| (key, value)),
            Some(many) => many.next(),
        })
    }

    pub fn keys(&self) -> impl Iterator<Item = &K> {
        self.iter().map(|(key, _)| key)
    }

    pub fn values(&self) -> impl Iterator<Item = &V> {
        self.iter().map(|(_, value)| value)
    }
}

impl<T: Ord + Clone> Default for SmallSet<T> {
    fn default() -> Self {
        Self(SmallMap::default())
    }
}

impl<T: Ord + Clone> SmallSet<T> {
    pub fn contains(&self, item: &T) -> bool {
        self.0.contains_key(item)
    }

    pub fn insert(&mut self, item: T) {
        self.0.insert(item, ());
    }

    pub fn iter(&self) -> impl Iterator<Item = &T> {
        self.0.keys()
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn it_is_an_ordered_map_at_any_size_and_leaves_its_copies_alone(
            steps in proptest::collection::vec((0..4u8, 0..24u8, any::<u8>()), 0..60),
        ) {
            let (mut map, mut model) = (SmallMap::<u8, u8>::default(), BTreeMap::new());
            for (action, key, value) in steps {
                let (map_before, model_before) = (map.clone(), model.clone());
                match action {
                    0 => prop_assert_eq!(map.remove(&key), model.remove(&key)),
                    1 => {
                        let change = |slot: &mut u8| std::mem::replace(slot, value);
                        prop_assert_eq!(map.get_mut(&key).map(change), model.get_mut(&key).map(change));
                    }
                    _ => {
                        map.insert(key, value);
                        model.insert(key, value);
                    }
                }
                prop_assert_eq!((map.len(), map.get(&key)), (model.len(), model.get(&key)));
                prop_assert!(map.iter().eq(&model) && map.iter_from(key).eq(model.range(key..)));
                prop_assert!(map_before.iter().eq(&model_before));
            }
        }
    }
}
