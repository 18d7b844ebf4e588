/* Checksums of the library's own code and weights, which are written in after it is linked. */

struct seal {
  int64_t start; /* counted from the table of seals */
  uint64_t bytes;
  uint64_t crc;
};

__attribute__((section(".model_seals"), used)) static const volatile struct seal seals[8] = {{0}};

/* zlib's CRC-32, eight bytes at a time. */
static uint32_t crc32_of(const unsigned char *data, uint64_t bytes) {
  uint32_t table[8][256];
  for (uint32_t byte = 0; byte < 256; byte++) {
    uint32_t crc = byte;
    for (int bit = 0; bit < 8; bit++) crc = crc >> 1 ^ (crc & 1 ? 0xedb88320 : 0);
    table[0][byte] = crc;
  }
  for (int later = 1; later < 8; later++) {
    for (int byte = 0; byte < 256; byte++) {
      uint32_t crc = table[later - 1][byte];
      table[later][byte] = crc >> 8 ^ table[0][crc & 255];
    }
  }
  uint32_t crc = UINT32_MAX;
  for (; bytes >= 8; bytes -= 8, data += 8) {
    crc = table[7][data[0] ^ (crc & 255)] ^ table[6][data[1] ^ (crc >> 8 & 255)] ^
          table[5][data[2] ^ (crc >> 16 & 255)] ^ table[4][data[3] ^ crc >> 24] ^
          table[3][data[4]] ^ table[2][data[5]] ^ table[1][data[6]] ^ table[0][data[7]];
  }
  while (bytes--) crc = crc >> 8 ^ table[0][(crc ^ *data++) & 255];
  return ~crc;
}

static int check_seals(void) {
  bool is_whole = seals[0].bytes > 0;
  for (size_t i = 0; is_whole && i < COUNT_OF(seals) && seals[i].bytes; i++) {
    uintptr_t start = (uintptr_t)seals + (uintptr_t)seals[i].start;
    is_whole = crc32_of((const unsigned char *)start, seals[i].bytes) == seals[i].crc;
  }
  return is_whole ? 0 : fail("the library is damaged; copy the folder that tune wrote again");
}
