# Corrects the chances that a source states, by how often its guesses were right. It learns one
# factor on the odds for each band of stated chance.

cdef enum:
    BANDS = 9
    PRIOR_WEIGHT = 1  # a pseudo-count of hits and of misses, which favours no correction
    MEMORY = 40       # Counts decay over about this many hits, or misses if they are rarer.


cdef struct Band:
    double trials, hits, stated_hits
    float excess  # the factor less 1, so that zeroed memory corrects nothing


cdef struct Calibration:
    Band bands[BANDS]


cdef inline Band* band_of(Calibration* calibration, float stated) noexcept nogil:
    cdef int low = <int>(stated >= 0.02) + (stated >= 0.05) + (stated >= 0.1) + (stated >= 0.2)
    cdef int high = <int>(stated >= 0.35) + (stated >= 0.55) + (stated >= 0.75) + (stated >= 0.9)
    return &calibration.bands[low + high]


cdef inline float corrected(Calibration* calibration, float stated) noexcept nogil:
    cdef float chance = min(stated, <float>0.995)
    cdef float shift = chance * band_of(calibration, chance).excess
    return (chance + shift) / (1 + shift)


cdef inline void count(Calibration* calibration, float stated, bint is_hit) noexcept nogil:
    cdef Band* band = band_of(calibration, stated)
    cdef double expected = corrected(calibration, stated)
    cdef double kept = 1 - expected * (1 - expected) / <int>MEMORY, prior = <int>PRIOR_WEIGHT
    band.trials = kept * band.trials + 1
    band.hits = kept * band.hits + is_hit
    band.stated_hits = kept * band.stated_hits + stated
    band.excess = (
        (prior + band.hits) / (prior + band.stated_hits)
        * (prior + band.trials - band.stated_hits) / (prior + band.trials - band.hits) - 1)
