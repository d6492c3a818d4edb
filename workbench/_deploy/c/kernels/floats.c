/* To the nearest step, and from halfway to the even one. NaN counts as 0. */
static int8_t quantized(float value, float scale, int32_t zero) {
    const float steps = value / scale, size = steps < 0 ? -steps : steps;
    int32_t whole = size < 256 ? (int32_t)size : size >= 256 ? 256 : 0;
    const float rest = size - (float)whole;
    whole += rest > 0.5f || (rest == 0.5f && whole % 2);
    return (int8_t)to_int8(zero + (steps < 0 ? -whole : whole));
}


static float standardised(double value, double mean, double scale, double if_missing) {
    return (float)(((value == value ? value : if_missing) - mean) / scale);
}


static int is_text(const char *text, const char *wanted) {
    while (*text && *text == *wanted) text++, wanted++;
    return *text == *wanted;
}
