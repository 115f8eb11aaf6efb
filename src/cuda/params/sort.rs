/// A pass of the radix sort takes one byte. A block has at least a thread for each of its values.
pub const SORT_DIGITS: u32 = 256;
pub const SORT_PASS_THREADS: u32 = 512;
